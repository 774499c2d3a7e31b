/* Writing a file so that it holds its old contents or the new, never a part. */
#ifndef TN_REPLACE_H
#define TN_REPLACE_H

#include <stdio.h>

#include "tinsmith/core.h"

/* Has `fill` write a new file beside `path`, and renames it over `path` once it is on disk. Whoever has the old file
 * open or mapped keeps its contents. An error on the stream is noticed here, so `fill` need not check its writes. */
tin_status tn_replace_file(const char *path, tin_status (*fill)(FILE *stream, const void *context),
                           const void *context);

#endif
