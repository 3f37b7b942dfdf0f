#include "values.h"

#include <errno.h>
#include <stdbool.h>

enum { WIDEST_SCALAR = 32 }; /* a numpy scalar has a buffer, but is packed as a number */

static Py_ssize_t buffer_size(PyObject *value)
{
	Py_buffer view;
	Py_ssize_t size;

	if (!PyObject_CheckBuffer(value))
		return 0;
	if (PyObject_GetBuffer(value, &view, PyBUF_STRIDES)) {
		PyErr_Clear(); /* the encoder meets it too, and explains it */
		return 0;
	}
	size = view.len;
	PyBuffer_Release(&view);
	return size > WIDEST_SCALAR ? size : 0;
}

/* Returns false, having done nothing, for any value but the commonest. */
static inline bool measure_scalar(PyObject *value, struct msgr_budget *budget)
{
	PyTypeObject *type = Py_TYPE(value);

	if (type == &PyUnicode_Type) {
		budget->size -= PyUnicode_GET_LENGTH(value);
		return true;
	}
	if (type == &PyBytes_Type) {
		budget->size -= Py_SIZE(value);
		budget->plain &= Py_SIZE(value) <= budget->largest;
		return true;
	}
	return type == &PyLong_Type || type == &PyFloat_Type || type == &PyBool_Type ||
	       value == Py_None;
}

/* Asking for a buffer can run Python, which can change the container that holds this item. */
static inline int measure_item(PyObject *item, Py_ssize_t depth, struct msgr_budget *budget)
{
	if (!measure_scalar(item, budget)) {
		int error;

		Py_INCREF(item);
		error = msgr_measure(item, depth, budget);
		Py_DECREF(item);
		if (error)
			return error;
	}
	return --budget->elements < 0 ? -E2BIG : budget->size < 0 ? -EMSGSIZE : 0;
}

static int measure_dict(PyObject *dict, Py_ssize_t depth, struct msgr_budget *budget)
{
	PyObject *key, *item;
	Py_ssize_t at = 0;
	int error = 0;

	while (!error && PyDict_Next(dict, &at, &key, &item)) {
		budget->plain &= Py_TYPE(key) != &PyTuple_Type;
		Py_INCREF(item);
		if (!(error = measure_item(key, depth, budget)))
			error = measure_item(item, depth, budget);
		Py_DECREF(item);
	}
	return error;
}

static int measure_sequence(PyObject *sequence, Py_ssize_t depth, struct msgr_budget *budget)
{
	int error = 0;

	for (Py_ssize_t at = 0; !error && at < Py_SIZE(sequence); at++)
		error = measure_item(PySequence_Fast_GET_ITEM(sequence, at), depth, budget);
	return error;
}

int msgr_measure(PyObject *value, Py_ssize_t depth, struct msgr_budget *budget)
{
	PyTypeObject *type = Py_TYPE(value);

	if (measure_scalar(value, budget))
		return 0;
	budget->plain &= type == &PyDict_Type || type == &PyList_Type || type == &PyTuple_Type;
	if (PyDict_Check(value))
		return depth > 0 ? measure_dict(value, depth - 1, budget) : -ELOOP;
	if (!PyList_Check(value) && !PyTuple_Check(value))
		budget->size -= PyUnicode_Check(value) ? PyUnicode_GetLength(value) : buffer_size(value);
	else if (PyType_IsSubtype(type, (PyTypeObject *)budget->extension) && Py_SIZE(value) == 2)
		budget->size -= buffer_size(PyTuple_GetItem(value, 1));
	else
		return depth > 0 ? measure_sequence(value, depth - 1, budget) : -ELOOP;
	return 0;
}
