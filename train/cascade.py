"""`python -m train.cascade --config FILE --out DIR` is equivalent to `ranca train`."""

from ranca_jax.cli.console import create_app, run_app
from ranca_jax.cli.train import train

if __name__ == "__main__":
    app = create_app()
    app.command()(train)
    run_app(app)
