"""The built-in layers: configs over `fnn.ops`, one family to a file."""
