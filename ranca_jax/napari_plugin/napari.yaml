name: ranca-jax
display_name: ranca-jax
contributions:
  commands:
    - id: ranca-jax.get_reader
      title: Open a result directory
      python_name: ranca_jax.napari_plugin.layers:get_reader
    - id: ranca-jax.widget
      title: Segment and correct nuclei
      python_name: ranca_jax.napari_plugin.widget:NucleiWidget
  readers:
    - command: ranca-jax.get_reader
      accepts_directories: true
      filename_patterns: ["*summary.csv"]
  widgets:
    - command: ranca-jax.widget
      display_name: Nuclei
