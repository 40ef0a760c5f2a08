cdef enum:
    RUN = 32  # neighboring rows that are staged together
