"""Builds the Cython extensions, and the SIMD kernels once per instruction set."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from glob import glob

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

INSTRUCTION_SETS = {"portable": []}
WITH_VNNI = {}  # for which only the narrow kernels differ
if platform.machine() in ("x86_64", "amd64"):
    INSTRUCTION_SETS |= {"avx2": ["-mavx2", "-mfma", "-mf16c"], "avx512": ["-mavx512f", "-mavx512bw", "-mfma"]}
    WITH_VNNI = {f"{name}_vnni": [*INSTRUCTION_SETS[name], "-DMMRT_VNNI"] for name in ("avx2", "avx512")}
KERNELS = [("kernels", *each) for each in INSTRUCTION_SETS.items()]
KERNELS += [("narrow", *each) for each in (INSTRUCTION_SETS | WITH_VNNI).items()]

KERNEL_FLAGS = ["-O3", "-std=gnu11", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden", "-g0", "-Wall"]
EXECUTOR = "mmrt.executor._executor"
VECTOR_LOOPS = ("mmrt.ops._jpeg", "mmrt.ops._quick", "mmrt.ops._vision")
VECTOR_FLAGS = ["-O3", "-fno-trapping-math", "-ffp-contract=off"]  # vectorised, but rounding as TensorFlow does
MODULES = sorted(path.removesuffix(".pyx").replace("/", ".") for path in glob("mmrt/**/*.pyx", recursive=True))


class BuildExtensions(build_ext):
    def build_extensions(self):
        def compile_kernels(build):
            source, name, flags = build
            return self.compiler.compile(
                [f"include/simd/{source}.c"],
                output_dir=os.path.join(self.build_temp, name),
                macros=[("MMRT_ISA", name)],
                extra_postargs=KERNEL_FLAGS + flags,
            )[0]

        executor = next(extension for extension in self.extensions if extension.name == EXECUTOR)
        with ThreadPoolExecutor() as pool:
            executor.extra_objects = list(pool.map(compile_kernels, KERNELS))
        self.parallel = self.parallel or os.cpu_count()
        super().build_extensions()


def extension(name):
    return Extension(
        name,
        [name.replace(".", "/") + ".pyx"],
        include_dirs=["include", numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
        extra_compile_args=["-O2", "-g0", "-pthread", *(VECTOR_FLAGS if name in VECTOR_LOOPS else [])],
        extra_link_args=["-pthread"],
        libraries=["m"],
        depends=glob("include/simd/*") if name in (EXECUTOR, "mmrt.compiler._codegen") else [],
    )


if __name__ == "__main__":  # the processes that Cython starts may import this file
    setup(
        cmdclass={"build_ext": BuildExtensions},
        ext_modules=cythonize(
            [extension(name) for name in MODULES],
            build_dir="build",
            nthreads=os.cpu_count(),
            compiler_directives={"language_level": 3, "cdivision": True, "auto_pickle": False, "binding": False},
        ),
    )
