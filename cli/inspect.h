/* `tinsmith inspect FILE`. */
#ifndef CLI_INSPECT_H
#define CLI_INSPECT_H

/* Lists the metadata and the tensors of a safetensors or GGUF file, and returns the exit status. */
int inspect_file(const char *path);

#endif
