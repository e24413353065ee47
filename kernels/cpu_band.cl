// One stretch of terms for a band of rows, VECTORS wide. The host repeats this file for each size.
//
// JOINT rows go through their terms together. One that lies past the band repeats the last.
// Only the last panel may have another stride. With `spare`, the last vector lies past it, and its sums are dropped.

#define LAST_PANEL ((VECTORS - 1) / PANEL)
#define FOR_PANELS UNROLL for (int i = 0; i <= LAST_PANEL; i++)
#define FOR_JOINT UNROLL for (int j = 0; j < JOINT; j++)
#define JOINT_ROW min(r + j, rows - 1L)
#define IN_PANELS(pointers, row, last_stride) \
  (pointers[v / PANEL] + (row) * (v / PANEL < LAST_PANEL ? PANEL * WIDTH : last_stride) + v % PANEL * WIDTH)

// Takes the rows' sums from `kept`, or from zero, and adds the terms of their masks.
#define SUM_ROWS(is_kept)                                                                              \
  vec sums[JOINT][VECTORS];                                                                            \
  if (is_kept) { FOR_JOINT FOR_VECTORS sums[j][v] = kept[r + j][v]; }                                     \
  else { FOR_JOINT FOR_VECTORS sums[j][v] = (vec)0; }                                                  \
  ROLLED for (; mask; mask &= mask - 1) {                                                              \
    const long at = lowest_bit(mask);                                                                  \
    vec x[JOINT];                                                                                      \
    FOR_JOINT x[j] = (vec)starts[j][at * step];                                                        \
    FOR_VECTORS {                                                                                      \
      vec term = load(IN_PANELS(b, at, last_stride));                                                  \
      if (JOINT > 1) pin_vector(term);                                                                 \
      FOR_JOINT sums[j][v] = multiply_add(x[j], term, sums[j][v]);                                     \
    }                                                                                                  \
  }
#define LOCATE_STRETCH                                                                                 \
  const long last_stride = p[LAST_PANEL].b_stride, step = band->step;                                  \
  const int rows = band->rows, row = band->row;                                                        \
  const ulong *masks = band->masks;                                                                    \
  global const real *b[LAST_PANEL + 1], *a = p->a + p->a_depths[k], *starts[JOINT];                    \
  global const int *a_rows = p->a_rows + row;                                                          \
  FOR_PANELS b[i] = p[i].b + k * p[i].b_stride

APART void JOIN(NAME, _add)(const Product *p, const Band *band, int k, Sums *restrict kept) {
  LOCATE_STRETCH;
  ROLLED for (long r = 0; r < rows; r += JOINT) {
    ulong mask = 0;
    FOR_JOINT mask |= masks[JOINT_ROW], starts[j] = a + a_rows[JOINT_ROW];
    if (!mask) continue;
    SUM_ROWS(true)
    FOR_JOINT FOR_VECTORS kept[r + j][v] = sums[j][v];
  }
}

// The last stretch of a gradient, whose sums go from the registers into a step of the weights.
// With a last term, it also adds that term's column times the new weights to `shift`.
APART void JOIN(NAME, _step)(const Product *p, const Band *band, int k, const Sums *kept, Sums shift) {
  LOCATE_STRETCH;
  const bool spare = band->vectors < VECTORS;
  const long spacing = p->state_spacing, last_width = (band->vectors - LAST_PANEL * PANEL) * WIDTH;
  global const real *last_b[LAST_PANEL + 1], *last_a = p->last_a;
  global real *out[LAST_PANEL + 1];
  FOR_PANELS out[i] = p[i].out, last_b[i] = p[i].last_b;
  real factors[FACTORS];
  UNROLL for (int i = 0; i < FACTORS; i++) factors[i] = p->factors[i];
  vec shifted[VECTORS];
  FOR_VECTORS shifted[v] = shift[v];
  ROLLED for (long r = 0; r < rows; r += JOINT) {
    ulong mask = 0;
    FOR_JOINT mask |= masks[JOINT_ROW], starts[j] = a + a_rows[JOINT_ROW];
    SUM_ROWS(kept)
    FOR_JOINT if (!j || r + j < rows) {
      const long at = row + r + j;
      const vec last = (vec)(last_a ? last_a[at] : 0);
      if (last_a) { FOR_VECTORS sums[j][v] = multiply_add(last, load(IN_PANELS(last_b, 0, 0)), sums[j][v]); }
      FOR_VECTORS if (v < VECTORS - 1 || !spare)
        sums[j][v] = step_weights(sums[j][v], IN_PANELS(out, at, last_width), spacing, factors);
      if (last_a) { FOR_VECTORS shifted[v] = multiply_add(last, sums[j][v], shifted[v]); }
    }
  }
  FOR_VECTORS shift[v] = shifted[v];
}
