// The CPU's matmul for a left-hand matrix with many zeros, such as blank pixels or silent ReLUs.
//
// It takes a row or two at a time across several panels, and visits only their non-zero terms. Those are
// added in the order of k, so the result is that of the dense matmul, and either may do any part of the work.

// The host defines BANDS, which lists the functions of cpu_band.cl. A width that has none takes the next.
#define BAND_KEY(joint, vectors) (2 * (vectors) + (joint) - 1)
#define BAND_SIZE(vectors) (vectors == 7 && PANEL == 4 ? 7 : vectors + vectors % 2)
#define BAND_CASE(name, ...)                                         \
  case BAND_KEY(__VA_ARGS__):                                        \
    if (is_step) name##_step(p, band, k, keeps ? kept : 0, shift); \
    else name##_add(p, band, k, kept);                               \
    break;

INLINE void sparse_band(const Product *p, int joint, Band *band, Sums *kept, Sums shift) {
  const bool steps = p->finish == OPTIMIZE, keeps = p->start || !steps || p->depth > STRETCH;
  const int size = BAND_SIZE(band->vectors), rows = band->rows;
  ROLLED for (int v = 0; keeps && v < size; v += PANEL) {
    global const real *start = p->start ? p[v / PANEL].start + band->row * p[v / PANEL].start_stride : 0;
    const long stride = p[v / PANEL].start_stride;
    ROLLED for (int r = 0; r < rows; r++)
      UNROLL for (int i = 0; i < PANEL; i++) kept[r][v + i] = start && v + i < size ? load(start + r * stride + i * WIDTH) : (vec)0;
  }
  ROLLED for (int k = 0; k < p->depth; k += STRETCH) {
    const bool is_step = steps && k + STRETCH >= p->depth;
    find_masks(p, band, k);
    switch (BAND_KEY(joint, size)) { BANDS(BAND_CASE) }
  }
}

// Does the matmuls that a Sparse record heads, and perhaps those of the next. Returns how many entries it has done.
APART int sparse_matmuls(const Memory *memory, global const Entry *head, int step, char *joint) {
#define MATMUL_AT(index) RECORD_OF(Matmul, head + (index))
  RECORD(Sparse) op = RECORD_OF(Sparse, head);
  const int panels = op->panels, height = MATMUL_AT(1)->rows;
  const int vectors = (panels - 1) * PANEL + (MATMUL_AT(panels)->columns + WIDTH - 1) / WIDTH;
  Product p[MOST_PANELS];
  describe(p, memory, MATMUL_AT(1), step);
  Band band;
  band.vectors = vectors, band.step = p->a_depths[1] - p->a_depths[0];
  if (*joint == UNDECIDED) *joint = best_joint(p, band.step, height, vectors);
  if (!*joint || (p->last_a && p->finish != OPTIMIZE)) return 0;
  ROLLED for (int i = 1; i < panels; i++) describe(p + i, memory, MATMUL_AT(1 + i), step);

#define SHIFT_AT(v, operand) (locate(memory, MATMUL_AT(panels + 2 + v / PANEL)->operand, step) + v % PANEL * WIDTH)
  Sums shift = {(vec)0}, kept[BAND];
  if (op->fuses_next) ROLLED for (int v = 0; v < vectors; v++) shift[v] = load(SHIFT_AT(v, start));
  ROLLED for (band.row = 0; band.row < height; band.row += BAND) {
    band.rows = min(BAND, height - band.row);
    sparse_band(p, *joint, &band, kept, shift);
    if (p->finish != OPTIMIZE) ROLLED for (int i = 0; i < panels; i++)
      finish_tile(p + i, band.row, band.rows, min(PANEL, vectors - i * PANEL), kept[0] + i * PANEL, MOST_PANELS * PANEL);
  }
  if (op->fuses_next) ROLLED for (int v = 0; v < vectors; v++) store(SHIFT_AT(v, ending.out), shift[v]);
  return op->fuses_next ? 2 * panels + 1 : panels;
}
