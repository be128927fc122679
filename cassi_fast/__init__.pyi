from .ops.backends import backend as backend
