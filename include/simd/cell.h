/* One step of a recurrent cell for one sequence, once the hidden state has been multiplied by its weights. */
#include "kernels.h"

INLINE vec activate(const Activation *f, vec x) {
    if (f->op == OP_SIGMOID) return sigmoid(x);
    if (f->op == OP_TANH) return hyperbolic_tangent(x);
    return clamp(x * f->factor + f->shift, f->low, f->high);
}

/* Lanes `at` to `at + n` of a gate's share of the hidden state, of its whole sum, and of that sum's activation. */
INLINE vec recalled(const Cell *c, ptrdiff_t gate, ptrdiff_t at, ptrdiff_t n) {
    const vec product = load(c->product + gate * c->padded_units + at);
    return c->bias ? product + load_first(c->bias + gate * c->units + at, n) : product;
}
#define DRIVEN(gate) load_first(c->x + (gate) * c->units + at, n)
#define GATE_SUM(gate) (DRIVEN(gate) + recalled(c, gate, at, n))
#define ACTIVATED(function, sum) activate(&c->terms->function, clamp(sum, -c->terms->clip, c->terms->clip))

INLINE vec lstm_lanes(const Cell *c, ptrdiff_t at, ptrdiff_t n) {
    enum { INPUT, OUTPUT, FORGET, CANDIDATE };
#define PEEPING(gate) (c->peepholes ? GATE_SUM(gate) + load_first(c->peepholes + gate * c->units + at, n) * memory : GATE_SUM(gate))
    vec memory = load(c->memory + at);
    const vec input = ACTIVATED(gate, PEEPING(INPUT));
    const vec forget = c->kind == COUPLED_LSTM_CELL ? 1.0f - input : ACTIVATED(gate, PEEPING(FORGET));
    memory = forget * memory + input * ACTIVATED(candidate, GATE_SUM(CANDIDATE));
    memory = clamp(memory, -c->terms->memory_clip, c->terms->memory_clip);
    store(c->memory + at, memory);
    return ACTIVATED(gate, PEEPING(OUTPUT)) * activate(&c->terms->output, memory);
}

enum { UPDATE_GATE, RESET_GATE, HIDDEN_GATE };

INLINE vec gru_lanes(const Cell *c, ptrdiff_t at, ptrdiff_t n) {
    const vec update = ACTIVATED(gate, GATE_SUM(UPDATE_GATE));
    vec product = recalled(c, HIDDEN_GATE, at, n);
    if (c->kind == GRU_RESETTING_PRODUCT_CELL) product *= ACTIVATED(gate, GATE_SUM(RESET_GATE));
    return (1.0f - update) * ACTIVATED(candidate, DRIVEN(HIDDEN_GATE) + product) + update * load(c->hidden + at);
}

#define FOR_UNITS for (ptrdiff_t at = 0, n; (n = least(LANES, c->units - at)) > 0; at += LANES)

static void reset_hidden(const Cell *c) {
    FOR_UNITS store(c->memory + at, ACTIVATED(gate, GATE_SUM(RESET_GATE)) * load(c->hidden + at));
}

static void cell(const Cell *given) {
    const CellTerms terms = *given->terms; /* copies, which no store can change, stay in registers */
    Cell own = *given;
    own.terms = &terms;
    const Cell *const c = &own;
    FOR_UNITS {
        const vec hidden = c->kind == RNN_CELL         ? ACTIVATED(gate, GATE_SUM(0))
                           : c->kind < GRU_CELL ? lstm_lanes(c, at, n)
                                                : gru_lanes(c, at, n);
        store(c->hidden + at, hidden);
        store_first(c->y + at, hidden, n);
    }
}
