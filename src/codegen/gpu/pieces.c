/* See pieces.h. */
#include "codegen/gpu/pieces.h"

#include "ir/node.h"

enum {
  SLAB = 64,
  MAX_HELD = 8,
  MAX_EARLY_LOADS = 8,
  MAX_EARLY_WORDS = 40,
  USUAL_SUMS = 128, /* of a thread, which leave room for any epilogue */
  MOST_SUMS = 192,  /* and for a light one */
  LIGHT_VALUES = 24,
};

/* A vector load that is made a trip ahead. */
typedef struct early_load {
  int expr, words, n_packets; /* packets that differ only in their rows share a load that does not */
  tn_formula *next;           /* (packet, word) */
} early_load;

struct tn_pieces {
  const tn_product *product;
  int columns, per_slab, slabs;
  int held, per_piece; /* the packets of a trip, and the trips of a piece */
  bool unrolls;
  tn_formula *first_row;
  early_load early[MAX_EARLY_LOADS];
  int n_early;
};

/* A vector of sums, within its piece and within the result. */
typedef struct sum_place {
  tn_formula *row, *column, *m, *n;
} sum_place;

static sum_place locate_piece(tn_writer *w, const tn_pieces *p, tn_formula *trip) {
  LET(m, I32, "$ + $ / $ * $", p->first_row, trip, p->per_piece * p->per_slab, SLAB);
  LET(n, I32, "$ + $ / $ % $ * $", p->product->n.first, trip, p->per_piece, p->per_slab, p->columns);
  return (sum_place){.m = m, .n = n};
}

static sum_place locate_vector(tn_writer *w, const tn_pieces *p, sum_place piece, tn_formula *trip, int i) {
  int width = p->product->store_width, per_row = p->columns / width;
  LET(number, U32, "($ % $ * $ + $) * 32 + $()", trip, p->per_piece, p->held, i, NAME("lane"));
  LET(row, I32, "$ / $", number, per_row);
  LET(column, I32, "$ % $ * $", number, per_row, width);
  return (sum_place){row, column, F("$ + $", piece.m, row), F("$ + $", piece.n, column)};
}

/* Whether any of the `count` rows from `first` on come after those that the tile before this one stores. */
static tn_formula *reaches_own(tn_writer *w, const tn_side *side, tn_formula *first, int count) {
  return side->own ? F("$ + $ > $", first, count, side->own) : NULL;
}

/* The last piece of a slab may reach into the next tile. */
static tn_formula *is_own(tn_writer *w, const tn_pieces *p, sum_place at) {
  const tn_side *m = &p->product->m, *n = &p->product->n;
  tn_formula *is_in_tile = n->tile % p->columns ? F("$ < $ + $", at.n, n->first, n->tile) : NULL;
  return F("$ && $ && $", reaches_own(w, m, at.m, 1), reaches_own(w, n, at.n, 1), is_in_tile);
}

static tn_packet packet_at(tn_writer *w, const tn_pieces *p, sum_place at) {
  const tn_side *m = &p->product->m, *n = &p->product->n;
  bool columns_overrun = n->rows.size % n->tile || n->tile % p->columns;
  tn_packet row = tn_packet_at(w, &p->product->at, &m->rows, at.m, 1, m->rows.size % (2 * (int64_t)m->tile) != 0);
  tn_packet packet = tn_packet_at(w, &row.lanes[0], &n->rows, at.n, p->product->store_width, columns_overrun);
  packet.valid = F("$ && $ && $", row.valid, packet.valid, is_own(w, p, at));
  return packet;
}

/* What goes through shared memory: the sum, or its cast to the operands' 16 bits if nothing else reads it. */
static int find_staged(const tn_product *product) {
  const tin_kernel *kernel = product->kernel;
  tin_dtype dtype = product->instruction->operands;
  int sum = kernel->contraction.sum, staged = sum;
  for (int i = sum + 1; i < kernel->n_exprs && tin_dtype_size(dtype) == 2 && !product->partials; i++) {
    const tin_expr *expr = &kernel->exprs[i];
    if (expr->src[0] != sum && expr->src[1] != sum && expr->src[2] != sum) continue;
    if (staged != sum || expr->op != TIN_OP_CAST || expr->dtype != dtype) return sum;
    staged = i;
  }
  return staged;
}

/* Whether the epilogue is few values in whole vectors, as a bias and an activation are. */
static bool is_light(tn_writer *w, const tn_product *product) {
  const tin_kernel *kernel = product->kernel;
  const bool *needed = tn_reach_epilogue(w, kernel);
  int axis = tn_last_axis(&product->n.rows), values = 0;
  for (int i = 0; i < kernel->n_exprs; i++) {
    const tin_expr *expr = &kernel->exprs[i];
    if (!needed[i] || expr->dtype == TIN_INDEX || !(expr->axes >> axis & 1)) continue;
    if (tn_is_access(expr) && !tn_is_contiguous(w, kernel, i, axis, TN_MAX_LANES)) return false;
    if (expr->op == TIN_OP_LOAD && expr->axes & product->m.rows.axes) return false;
    values += TN_MAX(tn_op_row(expr->op)->cost / 4, 1);
  }
  return values <= LIGHT_VALUES && kernel->n_stores == 1;
}

int tn_most_sums(tn_writer *w, const tn_product *product, bool has_all_rows) {
  if (tn_sums_in_steps(product->instruction)) return USUAL_SUMS / 2;
  bool is_rounded = find_staged(product) != product->kernel->contraction.sum;
  return has_all_rows && is_rounded && is_light(w, product) ? MOST_SUMS : USUAL_SUMS;
}

static void choose_early_loads(tn_writer *w, tn_pieces *p) {
  const tin_kernel *kernel = p->product->kernel;
  const bool *needed = tn_reach_epilogue(w, kernel);
  int width = p->product->store_width, axis = tn_last_axis(&p->product->n.rows), room = MAX_EARLY_WORDS;
  for (int i = 0; i < kernel->n_exprs && p->n_early < MAX_EARLY_LOADS && !p->product->partials; i++) {
    const tin_expr *load = &kernel->exprs[i];
    if (!needed[i] || load->op != TIN_OP_LOAD || load->src[1] >= 0 || !tn_is_contiguous(w, kernel, i, axis, width))
      continue;
    early_load early = {i, width * tin_dtype_size(load->dtype) / 4, load->axes & p->product->m.rows.axes ? p->held : 1};
    bool fits = early.words > 0 && early.words <= TN_MAX_LANES && tin_dtype_size(load->dtype) <= 4 &&
                early.words * early.n_packets <= room;
    if (!fits || tn_reach(w, kernel, TN_ROOT(i), NULL)[kernel->contraction.sum]) continue;
    room -= early.words * early.n_packets;
    early.next = tn_declare_array(w, "next", U32, (int64_t)early.words * early.n_packets, NULL);
    p->early[p->n_early++] = early;
  }
}

static void start_loads(tn_writer *w, const tn_pieces *p, tn_formula *trip) {
  sum_place piece = locate_piece(w, p, trip);
  for (int i = 0; i < p->held; i++) {
    tn_packet packet = packet_at(w, p, locate_vector(w, p, piece, trip, i));
    for (const early_load *load = p->early; load < p->early + p->n_early; load++) {
      if (i >= load->n_packets) continue;
      tn_formula *words[TN_MAX_LANES],
          *address = tn_address_at(w, &packet.lanes[0], &p->product->kernel->exprs[load->expr]);
      tn_read_vector(w, TN_GLOBAL, F("($)$", tn_pointer_to_const(U32), address), TIN_UINT32, load->words, NULL, words);
      for (int word = 0; word < load->words; word++) DO("$[$] = $", load->next, i * load->words + word, words[word]);
    }
  }
}

static void take_loads(tn_writer *w, const tn_pieces *p, int i, tn_packet *packet) {
  for (const early_load *load = p->early; load < p->early + p->n_early; load++)
    for (int lane = 0; lane < packet->width; lane++) {
      tin_dtype dtype = p->product->kernel->exprs[load->expr].dtype;
      int byte = lane * tin_dtype_size(dtype);
      tn_formula *bits = F("$[$] >> $", load->next, i % load->n_packets * load->words + byte / 4, byte % 4 * 8);
      packet->lanes[lane].values[load->expr] =
          tn_let(w, tn_type_of(dtype), tn_reinterpret(w, dtype == TIN_BOOL ? TIN_UINT8 : dtype, TIN_UINT32, bits));
    }
}

tn_pieces *tn_begin_pieces(tn_writer *w, const tn_product *product, bool has_all_rows) {
  tn_pieces *p = NEW(tn_pieces, 1);
  int width = product->store_width, columns = tn_piece_columns(product->n.tile),
      n_packets = TN_PIECE_ROWS * columns / width / 32;
  *p = (tn_pieces){product, columns, (int)tn_ceil_div(product->n.tile, columns),
                   product->m.tile / SLAB / (has_all_rows ? 1 : 2)};
  p->held = TN_MIN(n_packets, product->kernel->n_exprs > 150 ? 2 : width >= 4 ? 4 : MAX_HELD);
  int n_sums = p->slabs * product->n.tile / 2;
  if (n_sums > USUAL_SUMS) p->held = n_sums > (USUAL_SUMS + MOST_SUMS) / 2 ? 1 : 2;
  /* A lone warpgroup has no other to hide the latency of each trip. */
  p->unrolls = has_all_rows && is_light(w, product);
  p->per_piece = n_packets / p->held;
  p->first_row = tn_constant(
      w, "first_row", I32,
      F("$ + $() * $ + $()", product->m.first, NAME("group"), has_all_rows ? 0 : p->slabs * SLAB, NAME("warp_row")));
  choose_early_loads(w, p);
  if (p->n_early) start_loads(w, p, F("0"));
  return p;
}

void tn_store_pieces(tn_writer *w, tn_pieces *p, tn_formula *sums, int offset) {
  const tn_product *product = p->product;
  int staged = find_staged(product);
  tin_dtype dtype = product->kernel->exprs[staged].dtype;
  int width = product->store_width, run = TN_MIN(width, TN_GPU_VECTOR_BYTES / tin_dtype_size(dtype));
  int n_trips = p->slabs * p->per_slab * p->per_piece;
  LET(piece, NAMED_TYPE("%s<%d>", tin_dtype_size(dtype) == 2 ? "RoundedPiece" : "Piece", p->columns),
      "{$ + $ / 32 * $}", tn_shared_as(w, dtype, offset), w->grid->thread, TN_PIECE_ROWS * p->columns);
  OPEN_FOR(trip, U32, 0, n_trips, 1);
  w->block->unroll = p->unrolls ? TN_UNROLL_ALL : 1;
  sum_place first = locate_piece(w, p, trip), places[MAX_HELD];
  tn_packet packets[MAX_HELD];
  for (int i = 0; i < p->held; i++) {
    places[i] = locate_vector(w, p, first, trip, i);
    packets[i] = packet_at(w, p, places[i]);
    take_loads(w, p, i, &packets[i]);
  }
  if (p->n_early)
    IF ("$ + 1 < $", trip, n_trips) start_loads(w, p, F("($ + 1)", trip));
  IF ("!($ < $ && $ < $ && $ && $)", first.m, product->m.rows.points, first.n, product->n.rows.points,
      reaches_own(w, &product->m, first.m, TN_PIECE_ROWS), reaches_own(w, &product->n, first.n, p->columns))
    ADD(TN_CONTINUE);
  IF ("$ % $ == 0", trip, p->per_piece) DO("$.fill($, $ / $)", piece, sums, trip, p->per_piece);
  for (int i = 0; i < p->held; i++) {
    tn_formula *values[TN_MAX_LANES];
    for (int lane = 0; lane < width; lane += run)
      tn_read_vector(w, TN_LOCAL, F("$.at($, $ + $)", piece, places[i].row, places[i].column, lane), dtype, run, NULL,
                     values + lane);
    for (int lane = 0; lane < width; lane++) packets[i].lanes[lane].values[staged] = values[lane];
    if (product->partials)
      IF ("$", packets[i].valid) tn_store_partials(w, product, places[i].m, places[i].n, values);
    else
      tn_packet_compute(w, &packets[i], tn_stores_of(product->kernel));
  }
  for (int i = 0; i < p->held && !product->partials; i++)
    tn_packet_store(w, &packets[i], tn_stores_of(product->kernel));
}
