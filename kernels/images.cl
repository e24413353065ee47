// The work on images, shared by the CPU and GPU kernels. An image has a row for each pixel.

// The row of a pixel that is stored in a frame.
INLINE long framed(Picture p, long image, int y, int x) {
  return (image * p.frame_height + p.top + y * p.step_down) * p.frame_width + p.left + x * p.step_across;
}

// One pixel of a gathered image, perhaps shifted and mirrored.
INLINE void gather_pixel(const Memory *memory, RECORD(GatherImages) op, int step, int image, int y, int x) {
  const Picture p = op->picture;
  int from_y = y, from_x = x;
  if (op->moves.slots) {
    global const real *move = row_of(memory, op->moves, step, image);
    from_y -= (int)move[0];
    from_x = (move[2] != 0 ? p.width - 1 - x : x) - (int)move[1];
  }
  const bool inside = from_y >= 0 && from_y < p.height && from_x >= 0 && from_x < p.width;
  const long from = (from_y * p.width + from_x) * op->channels;
  const long sample = sample_at(memory, (long)step * memory->batch + op->first_sample + image);
  const long start = sample * p.height * p.width * op->channels;
  global const real *scale = locate(memory, op->scaling, step), *offset = scale + op->scaling.stride;
  global real *out = locate(memory, op->out, step) + image * op->image_size + framed(p, 0, y, x) * op->channels;
  for (int c = 0; c < op->channels; c++)
    out[c] = inside ? multiply_add(input_at(memory, start + from + c), scale[from + c], offset[from + c]) : 0;
}

#define FOR_CELL                                                       \
  for (int py = y * p.cell_height; py < (y + 1) * p.cell_height; py++) \
    for (int px = x * p.cell_width; px < (x + 1) * p.cell_width; px++)
#define AT_CELL(operand) (row_of(memory, operand, step, (image * p.cells_down + y) * p.cells_across + x) + channel)

// Reading and writing are apart, so that a GPU can read several cells before it writes any.
typedef struct {
  vec value, slope, pixel;
} Winner;
#define CELL_PARAMETERS(Kind) \
  const Memory *memory, RECORD(Kind) op, int step, long image, int y, int x, int channel, Winner *found

INLINE void find_winner(CELL_PARAMETERS(Pool)) {
  const Picture p = op->picture;
  global const real *sums = row_of(memory, op->sums, step, image * p.height * p.width) + channel;
  vec best = (vec)-INFINITY, best_slope = (vec)0, slope = (vec)0, nans = (vec)-0.0f;  // -0 adds nothing
  vec winner = (vec)(real)(y * p.cell_height * p.width + x * p.cell_width);
  FOR_CELL {
    vec value = load(sums + (py * p.width + px) * op->sums.stride);
    if (!op->rises) activate(op->activation, value, &value, &slope);
    best_slope = value > best ? slope : best_slope;
    winner = value > best ? (vec)(real)(py * p.width + px) : winner;
    best = value > best ? value : best;
    nans = value != value ? value : nans;
  }
  best += nans;
  if (op->rises) activate(op->activation, best, &best, &best_slope);
  found->value = best, found->slope = best_slope, found->pixel = winner;
}

INLINE void store_winner(CELL_PARAMETERS(Pool)) {
  const Picture p = op->picture;
  store(row_of(memory, op->out, step, framed(p, image, y, x)) + channel, found->value);
  if (op->slopes.slots) store(AT_CELL(op->slopes), found->slope);
  if (op->winners.slots) store(AT_CELL(op->winners), found->pixel);
}

// Its value is its δ.
INLINE void recall_winner(CELL_PARAMETERS(Unpool)) {
  const Picture p = op->picture;
  found->value = load(AT_CELL(op->delta)), found->pixel = load(AT_CELL(op->winners));
}

// Pixels beyond the last whole cell are never written, and stay zero.
INLINE void reward_winner(CELL_PARAMETERS(Unpool)) {
  const Picture p = op->picture;
  const vec delta = found->value, winner = found->pixel;
  global real *out = locate(memory, op->out, step) + channel;
  FOR_CELL
    store(out + framed(p, image, py, px) * op->out.stride, winner == (real)(py * p.width + px) ? delta : (vec)0);
}

// One weight, whose row is (channel, tap).
INLINE void permute(const Memory *memory, RECORD(Permute) op, int step, int row, int column) {
  const int channel = row / (int)op->taps, tap = row % (int)op->taps;
  const long place = op->first + channel + tap * op->tap_step + column * op->column_step;
  locate(memory, op->out, step)[place] = row_of(memory, op->source, step, row)[column];
}
