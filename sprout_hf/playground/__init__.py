"""A web page on which to try, compare and correct models. It needs the `playground` extra."""
