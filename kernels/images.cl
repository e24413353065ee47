// The work on images, shared by the CPU and GPU kernels. An image has a row for each pixel.

INLINE long framed(OpPointer op, long image, int y, int x) {
  const Picture p = op->picture;
  return (image * p.frame_height + p.top + y * p.step_down) * p.frame_width + p.left + x * p.step_across;
}

// One pixel of a gathered image, perhaps shifted and mirrored.
INLINE void gather_pixel(const Memory *memory, OpPointer op, int step, int image, int y, int x) {
  const Picture p = op->picture;
  int from_y = y, from_x = x;
  if (op->b.slots) {
    global const real *move = row_of(memory, op->b, step, image);
    from_y -= (int)move[0];
    from_x = (move[2] != 0 ? p.width - 1 - x : x) - (int)move[1];
  }
  const bool inside = from_y >= 0 && from_y < p.height && from_x >= 0 && from_x < p.width;
  const long from = (from_y * p.width + from_x) * op->columns;
  const long start = sample_at(memory, (long)step * memory->batch + op->first_row + image) * op->a.stride;
  global const real *scale = locate(memory, op->side, step), *offset = scale + op->side.stride;
  global real *out = locate(memory, op->out, step) + image * op->image_size + framed(op, 0, y, x) * op->columns;
  for (int c = 0; c < op->columns; c++)
    out[c] = inside ? multiply_add(input_at(memory, start + from + c), scale[from + c], offset[from + c]) : 0;
}

#define FOR_CELL                                                       \
  for (int py = y * p.cell_height; py < (y + 1) * p.cell_height; py++) \
    for (int px = x * p.cell_width; px < (x + 1) * p.cell_width; px++)
#define AT_CELL(operand) (row_of(memory, operand, step, (image * p.cells_down + y) * p.cells_across + x) + column)

// One cell of the sums in `a`. `start` may take its slope, `b` its winner, and `side` a copy with no border.
INLINE void pool_cell(const Memory *memory, OpPointer op, int step, long image, int y, int x, int column) {
  const Picture p = op->picture;
  global const real *sums = row_of(memory, op->a, step, image * p.height * p.width) + column;
  vec best = (vec)-INFINITY, best_slope = (vec)0, slope = (vec)0;
  const bool rises = op->activation >= FIRST_RISING;  // then only the largest sum needs activating
  vec winner = (vec)(real)(y * p.cell_height * p.width + x * p.cell_width);
  FOR_CELL {
    vec value = load(sums + (py * p.width + px) * op->a.stride);
    if (!rises) activate(op->activation, value, &value, &slope);
    best_slope = value > best ? slope : best_slope;
    winner = value > best ? (vec)(real)(py * p.width + px) : winner;
    best = maximum(value, best);
  }
  if (rises) activate(op->activation, best, &best, &best_slope);
  store(row_of(memory, op->out, step, framed(op, image, y, x)) + column, best);
  if (op->side.slots) store(AT_CELL(op->side), best);
  if (op->start.slots) {
    store(AT_CELL(op->start), best_slope);
    store(AT_CELL(op->b), winner);
  }
}

// One cell of the δ in `a`. Pixels beyond the last whole cell are never written, and stay zero.
INLINE void unpool_cell(const Memory *memory, OpPointer op, int step, long image, int y, int x, int column) {
  const Picture p = op->picture;
  const vec delta = load(AT_CELL(op->a)), winner = load(AT_CELL(op->b));
  global real *out = locate(memory, op->out, step) + column;
  FOR_CELL
    store(out + framed(op, image, py, px) * op->out.stride, winner == (real)(py * p.width + px) ? delta : (vec)0);
}

// Each of the three runs over the cells of each of `rows` images.
INLINE void visit(const int kind, const Memory *memory, OpPointer op, int step, int image, int y, int x,
                  int column) {
  if (kind == GATHER_IMAGES) gather_pixel(memory, op, step, image, y, x);
  else if (kind == POOL) pool_cell(memory, op, step, image, y, x, column);
  else unpool_cell(memory, op, step, image, y, x, column);
}

// One weight. `b` gives the place of the first tap, and the steps from it.
INLINE void permute(const Memory *memory, OpPointer op, int step, int row, int column) {
  const long place =
      op->b.offset + row / (int)op->taps + row % (int)op->taps * op->b.stride + column * op->b.slot_size;
  locate(memory, op->out, step)[place] = row_of(memory, op->a, step, row)[column];
}
