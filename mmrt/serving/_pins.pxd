cdef bint others_hold_pins() noexcept
