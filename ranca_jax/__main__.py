from ranca_jax.commands.app import main

if __name__ == "__main__":
    main()
