/* The limits that a profile holds kernels against. */
#ifndef TN_CPU_PEAKS_H
#define TN_CPU_PEAKS_H

/* Measures float32 operations, and bytes read from memory, in a second on all threads. Zero where that fails. */
void tn_cpu_peaks(void *device, double *flops, double *bytes);

#endif
