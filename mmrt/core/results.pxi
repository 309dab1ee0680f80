# What a kernel returns, as the list of arrays that the rest of mmrt expects.
# Uses no other include.


cpdef list as_results(returned):
    """Return what a kernel returned as a list of arrays. Anything else in it, such as a variable, passes through."""
    if type(returned) is cnp.ndarray:
        return [returned]
    if not isinstance(returned, (tuple, list)):
        returned = () if returned is None else (returned,)
    return [as_array(item) for item in returned]


cdef object as_array(item):
    if isinstance(item, bytes):
        return np.array(item, object)
    return np.asarray(item) if isinstance(item, (cnp.ndarray, np.generic, int, float, complex)) else item
