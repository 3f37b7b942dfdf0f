/* Measures a Python object before it is packed. */
#pragma once

#include <Python.h>

#include <stdbool.h>

struct msgr_budget {
	Py_ssize_t elements, size; /* what is left of each */
	Py_ssize_t largest;        /* of the `bytes` that are plain */
	PyObject *extension;       /* a subclass of tuple that is packed as one value */
	bool plain;                /* cleared by anything that the packer must not be given as it is */
};

/* Returns 0, -ELOOP if it nests too deeply, -E2BIG if it has too many elements, or -EMSGSIZE if it
 * has too many bytes. A part that is shared counts each time, and the walk stops at a limit. */
int msgr_measure(PyObject *value, Py_ssize_t depth, struct msgr_budget *budget);
