/* Where everything lies in the weights file and the workspace of exported C. Users keep weights files, so each weight
 * is stored as it is, in the order of the recording. */
#include "export/model.h"

void tn_model_lay_out(tn_model *model) {
  model->weights_bytes = TN_EXPORT_ALIGNMENT; /* the file's header */
  for (int i = 0; i < model->sites.count; i++) {
    tn_site *site = &model->sites.at[i];
    if (!site->buffer && site->kind != TN_SITE_WORKSPACE) continue;
    size_t *used = site->buffer ? &model->weights_bytes : &model->workspace_bytes;
    site->at = *used;
    *used += tn_export_aligned(site->buffer ? site->buffer->bytes : model->recording->allocations.at[i].bytes);
  }
}
