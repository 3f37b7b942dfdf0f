/* Checksums, record headers, socket I/O and msgpack measuring. Failures are negative errno values. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

/* CRC32C (Castagnoli), with the processor's instructions where it has them. */
uint32_t msgr_crc32c(const void *data, size_t size);
uint32_t msgr_crc32c_portable(const void *data, size_t size);

enum {
	MSGR_FIELDS = 6,
	MSGR_SIZE = 2, /* the field that holds the body's size */
	MSGR_HEAD = 32,
	MSGR_CHECKED_HEAD = MSGR_HEAD + 8,
};

void msgr_head_write(uint8_t head[MSGR_CHECKED_HEAD], const uint64_t fields[MSGR_FIELDS],
		     uint32_t body_crc);

/* Returns the body of the record at `data`, or NULL unless it is whole, sound and no larger. */
const uint8_t *msgr_record_read(const uint8_t *data, size_t size, bool checked, size_t largest,
				uint64_t fields[MSGR_FIELDS]);

/* Neither blocks. Each returns the bytes moved, which is 0 where it would have blocked.
 * The end of the stream is -ESHUTDOWN. */
ssize_t msgr_socket_send(int fd, const void *head, size_t head_size, const void *body,
			 size_t body_size);
ssize_t msgr_socket_receive(int fd, void *buffer, size_t size);

/* Walks one msgpack value without building it. Returns 0, -ELOOP if it nests too deeply, -E2BIG
 * if it has too many elements, or -EBADMSG unless it is well formed and fills the buffer. */
int msgr_msgpack_check(const void *data, size_t size, size_t max_depth, size_t max_elements);
