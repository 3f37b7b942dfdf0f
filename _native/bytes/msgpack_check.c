/* msgpack's own limits apply to each container, so they cannot bound a whole message. */
#include "bytes.h"

#include <errno.h>

#define DEEPEST 512

struct format {
	uint8_t count_size; /* bytes of big-endian count after the tag */
	uint8_t fixed;      /* further bytes that are always there */
	uint8_t children;   /* values for each counted item; 0 where the count is of bytes */
};

/* Tags 0xc0 to 0xdf. Those left out stand alone. */
static const struct format formats[32] = {
	[0x04] = { 1, 0, 0 }, { 2, 0, 0 }, { 4, 0, 0 },                         /* bin */
	{ 1, 1, 0 }, { 2, 1, 0 }, { 4, 1, 0 },                                  /* ext */
	{ 0, 4, 0 }, { 0, 8, 0 },                                               /* float */
	{ 0, 1, 0 }, { 0, 2, 0 }, { 0, 4, 0 }, { 0, 8, 0 },                     /* uint */
	{ 0, 1, 0 }, { 0, 2, 0 }, { 0, 4, 0 }, { 0, 8, 0 },                     /* int */
	{ 0, 2, 0 }, { 0, 3, 0 }, { 0, 5, 0 }, { 0, 9, 0 }, { 0, 17, 0 },       /* fixext */
	{ 1, 0, 0 }, { 2, 0, 0 }, { 4, 0, 0 },                                  /* str */
	{ 2, 0, 1 }, { 4, 0, 1 },                                               /* array */
	{ 2, 0, 2 }, { 4, 0, 2 },                                               /* map */
};

int msgr_msgpack_check(const void *data, size_t size, size_t max_depth, size_t max_elements,
		       bool *has_extension)
{
	const uint8_t *bytes = data;
	uint64_t awaited[DEEPEST + 1], elements = 0;
	size_t at = 0, depth = 0;

	awaited[0] = 1;
	while (awaited[depth]) {
		if (at == size || bytes[at] == 0xc1)
			return -EBADMSG;

		uint8_t tag = bytes[at++];
		struct format format = { 0, 0, 0 };
		uint64_t count = 0;

		if (tag >= 0x80 && tag < 0xa0) {
			format.children = tag < 0x90 ? 2 : 1;
			count = tag & 0x0f;
		} else if (tag >= 0xa0 && tag < 0xc0) {
			count = tag & 0x1f;
		} else if (tag >= 0xc0 && tag < 0xe0) {
			format = formats[tag - 0xc0];
			*has_extension |= (tag >= 0xc7 && tag <= 0xc9) || (tag >= 0xd4 && tag <= 0xd8);
		}
		if (size - at < (size_t)format.count_size + format.fixed)
			return -EBADMSG;
		for (int i = 0; i < format.count_size; i++)
			count = count << 8 | bytes[at++];
		at += format.fixed;
		if (count > size - at)
			return -EBADMSG;

		awaited[depth]--;
		if (format.children) {
			if (depth >= max_depth || depth == DEEPEST)
				return -ELOOP;
			awaited[++depth] = count * format.children;
			elements += awaited[depth];
			if (elements > max_elements)
				return -E2BIG;
		} else {
			at += count;
		}
		while (depth && !awaited[depth])
			depth--;
	}
	return at == size ? 0 : -EBADMSG;
}
