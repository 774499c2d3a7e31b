/* The helper of launches that overlap on CUDA. library.c explains the marks. */

/* Waits for the kernels before this one to end, and then, if $1, lets the next one start. The compiler may move a load of
 * constant memory across any barrier, but not out of a branch, so the caller branches on this, which is never 0. */
HELPER u32 follow_earlier_$1_u32(void) {
  u32 multiprocessors;
  asm volatile("griddepcontrol.wait; mov.u32 %0, %%nsmid;" : "=r"(multiprocessors)::"memory");
  if ($1) asm volatile("griddepcontrol.launch_dependents;");
  return multiprocessors;
}
