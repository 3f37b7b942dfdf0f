/*
 * messenger._bytes: the calls that every message makes.
 *
 * These are plain extension functions on the stable ABI, because a cffi call with a buffer costs
 * ten times as much, and a small message makes several.
 */
#include "values.h" /* first, for Python.h */

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "bytes.h"

enum {
	LONG_ENOUGH_TO_SHARE = 64 << 10, /* below this, letting go of the GIL costs more */
	WORTH_COPYING = 4 << 10,         /* for no more, a view costs more than a copy */
	MALLOC_KEEPS = 31 << 20,         /* glibc recycles no larger block */
};

/* Evaluates `call`, without the GIL if it has `size` bytes to work through. */
#define WORK(size, call)                                                                           \
	({                                                                                         \
		PyThreadState *state = (size) >= LONG_ENOUGH_TO_SHARE ? PyEval_SaveThread() : NULL; \
		__auto_type result_ = (call);                                                      \
		if (state)                                                                         \
			PyEval_RestoreThread(state);                                               \
		result_;                                                                           \
	})

static int has_arguments(Py_ssize_t count, Py_ssize_t wanted)
{
	if (count != wanted)
		PyErr_Format(PyExc_TypeError, "expected %zd arguments", wanted);
	return count == wanted;
}

/* Takes over both references, either of which may be NULL after a failure. */
static PyObject *pair(PyObject *first, PyObject *second)
{
	PyObject *both = first && second ? PyTuple_Pack(2, first, second) : NULL;

	Py_XDECREF(first);
	Py_XDECREF(second);
	return both;
}

static PyObject *checksum(PyObject *data, uint32_t (*function)(const void *, size_t))
{
	Py_buffer view;
	uint32_t crc;

	if (PyObject_GetBuffer(data, &view, PyBUF_SIMPLE))
		return NULL;
	crc = WORK(view.len, function(view.buf, view.len));
	PyBuffer_Release(&view);
	return PyLong_FromUnsignedLong(crc);
}

static PyObject *crc32c(PyObject *Py_UNUSED(module), PyObject *data)
{
	return checksum(data, msgr_crc32c);
}

static PyObject *crc32c_portable(PyObject *Py_UNUSED(module), PyObject *data)
{
	return checksum(data, msgr_crc32c_portable);
}

static PyObject *encode_checked(PyObject *Py_UNUSED(module), PyObject *const *args,
				Py_ssize_t count)
{
	uint8_t head[MSGR_CHECKED_HEAD];
	uint64_t fields[MSGR_FIELDS];
	Py_buffer body;

	if (!has_arguments(count, 2))
		return NULL;
	for (int i = 0; i < MSGR_FIELDS; i++) {
		PyObject *field = PyTuple_GetItem(args[0], i);

		if (!field || ((fields[i] = PyLong_AsUnsignedLongLong(field)) == UINT64_MAX &&
			       PyErr_Occurred()))
			return NULL;
	}
	if (PyObject_GetBuffer(args[1], &body, PyBUF_SIMPLE))
		return NULL;
	msgr_head_write(head, fields, WORK(body.len, msgr_crc32c(body.buf, body.len)));
	PyBuffer_Release(&body);
	return pair(PyBytes_FromStringAndSize((char *)head, sizeof(head)), Py_NewRef(args[1]));
}

static PyObject *header_of(const uint64_t fields[MSGR_FIELDS])
{
	PyObject *header = PyTuple_New(MSGR_FIELDS);

	for (int i = 0; header && i < MSGR_FIELDS; i++) {
		PyObject *field = PyLong_FromUnsignedLongLong(fields[i]);

		if (!field || PyTuple_SetItem(header, i, field))
			Py_CLEAR(header);
	}
	return header;
}

static PyObject *decode_small(PyObject *const *args, Py_ssize_t count, bool checked)
{
	const uint8_t *data, *body;
	uint64_t fields[MSGR_FIELDS];
	Py_ssize_t size, used = 0;
	PyObject *records;
	Py_buffer view;

	if (!has_arguments(count, 2) || ((size = PyLong_AsSsize_t(args[1])) == -1 && PyErr_Occurred()) ||
	    PyObject_GetBuffer(args[0], &view, PyBUF_SIMPLE))
		return NULL;
	data = view.buf;
	size = Py_MAX(0, Py_MIN(size, view.len));
	records = PyList_New(0);
	while (records &&
	       (body = msgr_record_read(data + used, size - used, checked, WORTH_COPYING, fields))) {
		PyObject *record = pair(header_of(fields),
					PyBytes_FromStringAndSize((char *)body, fields[MSGR_SIZE]));

		if (!record || PyList_Append(records, record))
			Py_CLEAR(records);
		Py_XDECREF(record);
		used = body + fields[MSGR_SIZE] - data;
	}
	PyBuffer_Release(&view);
	return pair(records, PyLong_FromSsize_t(used));
}

static PyObject *decode_bare(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
	return decode_small(args, count, false);
}

static PyObject *decode_checked(PyObject *Py_UNUSED(module), PyObject *const *args,
				Py_ssize_t count)
{
	return decode_small(args, count, true);
}

static PyObject *socket_send(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
	Py_ssize_t head_size, sent;
	Py_buffer body;
	char *head;
	long fd;

	if (!has_arguments(count, 3) || ((fd = PyLong_AsLong(args[0])) == -1 && PyErr_Occurred()) ||
	    PyBytes_AsStringAndSize(args[1], &head, &head_size) ||
	    PyObject_GetBuffer(args[2], &body, PyBUF_SIMPLE))
		return NULL;
	sent = WORK(body.len, msgr_socket_send(fd, head, head_size, body.buf, body.len));
	PyBuffer_Release(&body);
	return PyLong_FromSsize_t(sent);
}

static PyObject *socket_receive(PyObject *Py_UNUSED(module), PyObject *const *args,
				Py_ssize_t count)
{
	Py_ssize_t received;
	Py_buffer room;
	long fd;

	if (!has_arguments(count, 2) || ((fd = PyLong_AsLong(args[0])) == -1 && PyErr_Occurred()) ||
	    PyObject_GetBuffer(args[1], &room, PyBUF_WRITABLE))
		return NULL;
	received = WORK(room.len, msgr_socket_receive(fd, room.buf, room.len));
	PyBuffer_Release(&room);
	return PyLong_FromSsize_t(received);
}

static PyObject *check_msgpack(PyObject *Py_UNUSED(module), PyObject *args)
{
	Py_ssize_t size, max_depth, max_elements;
	const char *data;

	if (!PyArg_ParseTuple(args, "y#nn", &data, &size, &max_depth, &max_elements))
		return NULL;
	return PyLong_FromLong(-WORK(size, msgr_msgpack_check(data, size, max_depth, max_elements)));
}

/* Faulting in fresh pages costs more than receiving the bytes that fill them. */
static void avoid_page_faults(char *start, size_t size)
{
	static int primed;

	if (size > MALLOC_KEEPS) {
		uintptr_t page = sysconf(_SC_PAGESIZE), skip = -(uintptr_t)start & (page - 1);

		madvise(start + skip, size - skip, MADV_HUGEPAGE);
	} else if (!primed) {
		/* glibc keeps up to twice the largest block that was ever freed: mallopt(3). */
		void *volatile block = malloc(MALLOC_KEEPS);

		free(block);
		primed = 1;
	}
}

static PyObject *new_bytes(PyObject *Py_UNUSED(module), PyObject *argument)
{
	Py_ssize_t size = PyLong_AsSsize_t(argument);
	PyObject *bytes = PyErr_Occurred() ? NULL : PyBytes_FromStringAndSize(NULL, size);

	if (bytes)
		avoid_page_faults(PyBytes_AsString(bytes), size);
	return bytes;
}

static PyObject *measure(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
	struct msgr_budget budget = { .plain = true };
	Py_ssize_t depth, *limits[] = { &depth, &budget.elements, &budget.size, &budget.largest };
	int error;

	if (!has_arguments(count, 2) || !(budget.extension = PyTuple_GetItem(args[1], 4)))
		return NULL;
	if (!PyType_Check(budget.extension))
		return PyErr_Format(PyExc_TypeError, "expected a type");
	for (int i = 0; i < 4; i++)
		if ((*limits[i] = PyLong_AsSsize_t(PyTuple_GetItem(args[1], i))) == -1 && PyErr_Occurred())
			return NULL;
	error = msgr_measure(args[0], depth, &budget);
	return PyLong_FromLong(error ? -error : budget.plain ? -1 : 0);
}

#define FAST(function) (PyCFunction)(void (*)(void))function, METH_FASTCALL

/* messenger/_bytes.pyi describes them. */
static PyMethodDef functions[] = {
	{ "check_msgpack", check_msgpack, METH_VARARGS, NULL },
	{ "crc32c", crc32c, METH_O, NULL },
	{ "crc32c_portable", crc32c_portable, METH_O, NULL },
	{ "decode_bare", FAST(decode_bare), NULL },
	{ "decode_checked", FAST(decode_checked), NULL },
	{ "encode_checked", FAST(encode_checked), NULL },
	{ "measure", FAST(measure), NULL },
	{ "new_bytes", new_bytes, METH_O, NULL },
	{ "socket_receive", FAST(socket_receive), NULL },
	{ "socket_send", FAST(socket_send), NULL },
	{ 0 },
};

PyMODINIT_FUNC PyInit__bytes(void)
{
	static PyModuleDef module = { PyModuleDef_HEAD_INIT, .m_name = "messenger._bytes",
				      .m_methods = functions };

	return PyModuleDef_Init(&module);
}
