/* Records, to and from dicts. */
#include "core.h"

static bool read_tensors(PyObject *views, tpier_named_tensor *tensors)
{
    PyObject *name;
    PyObject *view;

    for (Py_ssize_t at = 0; PyDict_Next(views, &at, &name, &view); tensors++)
        if (!read_text(name, "a tensor's name", &tensors->name) ||
            !(tensors->tensor = view_tensor(view)))
            return false;
    return true;
}

static bool read_meta(PyObject *entries, tpier_meta *meta)
{
    PyObject *key;
    PyObject *value;

    for (Py_ssize_t at = 0; PyDict_Next(entries, &at, &key, &value); meta++)
        if (!read_text(key, "a metadata key", &meta->key) ||
            !read_text(value, "a metadata value", &meta->value))
            return false;
    return true;
}

/* No Python code runs until a failure, so the dicts keep their sizes. */
tpier_record *record_of(PyObject *views, PyObject *entries)
{
    const size_t n_tensors = (size_t)PyDict_Size(views);
    const size_t n_meta = (size_t)PyDict_Size(entries);
    tpier_named_tensor *tensors = calloc(n_tensors + 1, sizeof *tensors);
    tpier_meta *meta = calloc(n_meta + 1, sizeof *meta);
    tpier_record *record = NULL;

    if (!tensors || !meta)
        PyErr_NoMemory();
    else if (read_tensors(views, tensors) && read_meta(entries, meta))
        failed(tpier_record_new(tensors, n_tensors, meta, n_meta, &record));

    for (size_t i = 0; tensors && i < n_tensors; i++)
        tpier_tensor_release(tensors[i].tensor);
    free(meta);
    free(tensors);
    return record;
}

void dict_add(PyObject **dict, const char *name, PyObject *value)
{
    PyObject *key = value ? PyUnicode_FromString(name) : NULL;

    if (!key || PyDict_SetItem(*dict, key, value) < 0)
        Py_CLEAR(*dict);
    Py_XDECREF(key);
    Py_XDECREF(value);
}

PyObject *record_unpack(PyObject *connection, const tpier_record_info *info)
{
    PyObject *tensors = PyDict_New();
    for (size_t i = 0; tensors && i < info->n_tensors; i++)
        dict_add(&tensors, info->tensors[i].name,
                 view_new(tensor_type, tpier_tensor_retain(info->tensors[i].tensor), connection));

    PyObject *meta = tensors ? PyDict_New() : NULL;
    for (size_t i = 0; meta && i < info->n_meta; i++)
        dict_add(&meta, info->meta[i].key, PyUnicode_FromString(info->meta[i].value));
    return Py_BuildValue("KNN", (unsigned long long)info->version, tensors, meta);
}
