"""A web page for trying and comparing models. It needs the `playground` extra."""
