/* Checksums, socket I/O and msgpack measuring. Failures are negative errno values. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

/* CRC32C (Castagnoli), with the processor's instructions where it has them. */
uint32_t msgr_crc32c(const void *data, size_t size);
uint32_t msgr_crc32c_portable(const void *data, size_t size);

/* Neither blocks. Each returns the bytes moved, which is 0 where it would have blocked.
 * The end of the stream is -ESHUTDOWN. */
ssize_t msgr_socket_send(int fd, const void *head, size_t head_size, const void *body,
			 size_t body_size);
ssize_t msgr_socket_receive(int fd, void *buffer, size_t size);

/* Walks one msgpack value without building it. Returns 0, -ELOOP if it nests too deeply, -E2BIG
 * if it has too many elements, or -EBADMSG unless it is well formed and fills the buffer. */
int msgr_msgpack_check(const void *data, size_t size, size_t max_depth, size_t max_elements);
