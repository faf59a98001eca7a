/* The emulated module is linked with this around madvise. The emulator pins nothing, so a tier of any size costs only
 * the pages that a test touches. */
#include <linux/mman.h>
#include <sys/mman.h>

int real_madvise(void *start, size_t bytes, int advice) __asm__("__real_madvise");
int unbacked_madvise(void *start, size_t bytes, int advice) __asm__("__wrap_madvise");

int unbacked_madvise(void *start, size_t bytes, int advice)
{
    return advice == MADV_POPULATE_WRITE ? 0 : real_madvise(start, bytes, advice);
}
