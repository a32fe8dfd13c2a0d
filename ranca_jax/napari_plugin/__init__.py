"""The napari plugin. Only `widget` imports napari and Qt on import, and only `launch` uses it."""
