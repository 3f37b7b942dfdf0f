/* Checksums, socket I/O and msgpack measuring. Failures are negative errno values. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>
#include <sys/uio.h>

/* CRC32C (Castagnoli), with the processor's instructions where it has them. `crc` is that of the
 * bytes before these, or 0. */
uint32_t msgr_crc32c(uint32_t crc, const void *data, size_t size);
uint32_t msgr_crc32c_portable(uint32_t crc, const void *data, size_t size);

/* Neither blocks. Each returns the bytes moved, which is 0 where it would have blocked.
 * The end of the stream is -ESHUTDOWN. `size` is that of all the parts. */
ssize_t msgr_socket_send(int fd, struct iovec *parts, size_t count, size_t size);
ssize_t msgr_socket_receive(int fd, void *buffer, size_t size);

/* Walks one msgpack value without building it. Returns 0, -ELOOP if it nests too deeply, -E2BIG
 * if it has too many elements, or -EBADMSG unless it is well formed and fills the buffer.
 * Sets `has_extension` if it meets one. */
int msgr_msgpack_check(const void *data, size_t size, size_t max_depth, size_t max_elements,
		       bool *has_extension);
