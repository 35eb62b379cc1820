"""The errors that cross module and process boundaries."""


class OnnxdiffError(Exception):
    """The run cannot go on. The message is for the user: it gives the cause and what to do next."""


class OutOfSpace(OnnxdiffError):
    """The temporary folder's disk is nearly full."""


class NotEvaluable(Exception):
    """A call or fragment cannot be evaluated on these inputs. The run goes on without that result."""
