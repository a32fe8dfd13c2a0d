"""The input manifest: which file is which image, channel, plane, time point, well and tile.

Only this package derives meaning from file names. `build.build_manifest` is its entry point.
"""
