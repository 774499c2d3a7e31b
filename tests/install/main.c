/* A user's program, in C and in C++: it sees only the installed header and library. */
#include <stdio.h>
#include <tinsmith.h>

int main(void) {
  tin_scope scope = tin_scope_begin();
  const float values[] = {0, 1, 2, 3};
  tin_tensor *all = tin_from_data(values, TIN_DIMS(4), TIN_FLOAT32, NULL);
  tin_tensor *x = tin_getitem(all, TIN_ITEMS(TIN_SLICE(1, 4, 1)));
  tin_tensor *squares = tin_contiguous(tin_square(x)); /* so that there is an elementwise kernel */
  double sum = 0;
  if (tin_realize(TIN_TENSORS(squares)) != TIN_OK ||
      tin_item_float(tin_sum(squares, TIN_ALL_AXES, TIN_DROP_DIMS), &sum) != TIN_OK)
    fprintf(stderr, "%s\n", tin_error_message());
  else
    puts(tin_device_of(squares));

  /* This links the file readers, and with them the libraries that they need. */
  bool refused = !tin_archive_load("") && !tin_idx_load("");
  tin_scope_end(scope);
  return sum == 14 && refused ? 0 : 1;
}
