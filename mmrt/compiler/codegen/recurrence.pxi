# Recording a recurrent layer's steps through time.
# Uses operands.pxi: expect, one_row; values.pxi: Value; anchors.pxi: add_anchor, stored_layout.

GATE_PANELS = "gate panels"  # the key of a layout


def gate_panels(weights, ssize gates):
    """Return recurrent weights, [directions, gates * units, units], as panels of which no two gates share one."""
    directions, _, units = weights.shape
    by_gate = weights.reshape((directions * gates, units, units))
    if units % MMRT_PANEL:
        by_gate = np.pad(by_gate, ((0, 0), (0, -units % MMRT_PANEL), (0, 0)), constant_values=0)
    return by_gate.reshape((by_gate.size // MMRT_PANEL // units, MMRT_PANEL, units)).transpose((0, 2, 1))


cdef OperandId whole_operand(Value value, ssize size, list reads) except -1:
    """Return the operand of all a value's elements, in order, and add its buffer to `reads`."""
    if value is None:
        return 0
    expect(value.size == size)
    value = value if value.is_row_major() else value.recorder.copy(value, None)
    reads.append(value.memory())
    return value.recorder.writer.operand(one_row(value.buffer, value.offset))


cdef Activation activation_of(tuple described) except *:
    name, factor, shift, low, high = described
    return Activation(op=OPCODES[name], factor=factor, shift=shift, low=low, high=high)


@primitive
def recur(
    str kind, tuple backwards, tuple activations, float clip, float memory_clip, bint keeps_memories, bint quantises,
    Value x not None, Value weights not None, Value hidden, Value memory, Value bias, Value peepholes, Value lengths,
):
    """Record a `_Recurrence`, and return its three results. An activation is an elementwise op and a ramp's terms."""
    expect(x.axes.rank == weights.axes.rank == 3 and len(backwards) == weights.axes.sizes[0] <= 2)
    cdef CellKind code = <CellKind><int>CELL_KINDS[kind]
    cdef ssize steps = x.axes.sizes[0], batch = x.axes.sizes[1], directions = len(backwards)
    cdef ssize units = weights.axes.sizes[2], gates = gate_count(code), panels = ceil_div(units, MMRT_PANEL)
    expect(weights.axes.sizes[1] == gates * units and not (quantises and batch > MOST_SEQUENCES))
    cdef Value packed = stored_layout(weights, GATE_PANELS, (directions * gates * panels, units, MMRT_PANEL))
    if packed is None or not weights.is_row_major():
        packed = gate_panels(weights, gates)
    cdef Value out = x.recorder.new_of((steps + 1 + (steps if keeps_memories else 1), batch * directions * units))
    cdef ssize states = out.axes.sizes[1]
    cdef list reads = []
    cdef RecurrenceRecord record = RecurrenceRecord(
        x=whole_operand(x, steps * states * gates, reads), weights=whole_operand(packed, packed.size, reads),
        out=x.recorder.writer.operand(one_row(out.buffer)), hidden=whole_operand(hidden, states, reads),
        memory=whole_operand(memory, states, reads), bias=whole_operand(bias, directions * gates * units, reads),
        peepholes=whole_operand(peepholes, directions * 3 * units, reads), lengths=whole_operand(lengths, batch, reads),
        kind=code, steps=steps, batch=batch, units=units, directions=directions,
        keeps_memories=keeps_memories, quantises=quantises,
        backwards=sum([bool(each) << direction for direction, each in enumerate(backwards)]),
    )
    cdef CellTerms terms
    terms.gate, terms.candidate = activation_of(activations[0]), activation_of(activations[1])
    terms.output, terms.clip, terms.memory_clip, terms.unused = activation_of(activations[2]), clip, memory_clip, 0
    words = (<char*>&record)[: sizeof(record)] + (<char*>&terms)[: sizeof(terms)]
    add_anchor(RECURRENCE_STEP, out, words, tuple(reads), 1).stands_alone = True
    cdef tuple every = (steps, batch, directions, units), last = (directions, batch, units)
    memories = out.part(0, steps + 1, steps if keeps_memories else 1).reshape(every if keeps_memories else last)
    return out.part(0, 0, steps).reshape(every), out.part(0, steps, 1).reshape(last), memories
