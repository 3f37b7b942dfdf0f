/* Record headers, as docs/wire-protocol.md lays them out. */
#include "bytes.h"

#include <endian.h>
#include <string.h>

static const uint8_t widths[MSGR_FIELDS] = { 2, 2, 4, 8, 8, 8 };

static uint8_t *put(uint8_t *to, uint64_t value, size_t width)
{
	value = htole64(value);
	memcpy(to, &value, width);
	return to + width;
}

static uint64_t get(const uint8_t *from, size_t width)
{
	uint64_t value = 0;

	memcpy(&value, from, width);
	return le64toh(value);
}

void msgr_head_write(uint8_t head[MSGR_CHECKED_HEAD], const uint64_t fields[MSGR_FIELDS],
		     uint32_t body_crc)
{
	uint8_t *at = head;

#pragma GCC unroll 6
	for (int i = 0; i < MSGR_FIELDS; i++)
		at = put(at, fields[i], widths[i]);
	at = put(at, body_crc, 4);
	put(at, msgr_crc32c(head, at - head), 4);
}

const uint8_t *msgr_record_read(const uint8_t *data, size_t size, bool checked, size_t largest,
				uint64_t fields[MSGR_FIELDS])
{
	size_t head_size = checked ? MSGR_CHECKED_HEAD : MSGR_HEAD;
	const uint8_t *at = data;

	if (size < head_size)
		return NULL;
#pragma GCC unroll 6
	for (int i = 0; i < MSGR_FIELDS; at += widths[i++])
		fields[i] = get(at, widths[i]);
	if (fields[MSGR_SIZE] > largest || fields[MSGR_SIZE] > size - head_size)
		return NULL;
	if (checked && (get(at + 4, 4) != msgr_crc32c(data, MSGR_HEAD + 4) ||
			get(at, 4) != msgr_crc32c(data + head_size, fields[MSGR_SIZE])))
		return NULL;
	return data + head_size;
}
