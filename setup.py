from glob import glob

from setuptools import Extension, setup

setup(
    cffi_modules=["_native/build.py:builder"],
    ext_modules=[
        Extension(
            "messenger._bytes",
            sorted(glob("_native/bytes/*.c")),
            depends=glob("_native/bytes/*.h"),
            extra_compile_args=["-std=gnu11", "-O2", "-Wall", "-Wextra", "-fvisibility=hidden"],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
