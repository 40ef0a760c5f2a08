# Each kernel is translated to C once, then compiled once per SIMD level.
package = 'fastreg/_kernels'
fs = import('fs')

kernels = [
  'additive',
  'basis',
  'batched_fits',
  'branch_and_bound',
  'categorical',
  'cholesky',
  'column_subset',
  'columns',
  'coordinate_descent/active_set',
  'coordinate_descent/block_solver',
  'coordinate_descent/loss',
  'coordinate_descent/multinomial_loss',
  'coordinate_descent/solver',
  'expression',
  'fixed_effects/absorbed_rows',
  'fixed_effects/laplacian',
  'fixed_effects/run_passes',
  'fixed_effects/schur',
  'fixed_effects/structure',
  'families',
  'folds',
  'glm',
  'group_fits',
  'integers',
  'iterative_refinement',
  'labels',
  'lane_solver',
  'leverage',
  'loess/array_ops',
  'loess/gaussian_series',
  'loess/grouped_fit',
  'loess/interpolation',
  'loess/kd_tree',
  'loess/local_fit',
  'loess/sliding_window',
  'loess/treecode',
  'moments',
  'multinomial',
  'products',
  'qr',
  'quantile',
  'rolling',
  'rows',
  'score_sums',
  'selection',
  'sgd/order',
  'sgd/update',
  'sparse',
  'staging',
  'strings',
  'subset_qr',
  'tridiagonal',
  'weights',
]

level_flags = {
  'baseline': [],
  'avx2': ['-march=x86-64-v3'],
  'avx512': ['-march=x86-64-v4', '-mprefer-vector-width=512'],
}
levels = host_machine.cpu_family() == 'x86_64' ? get_option('simd_levels') : ['baseline']

# Compensated sums need every rounding as written, so multiply-adds are fused only by name.
c_args = ['-ffp-contract=off', '-fno-math-errno']
module_options = {
  'dependencies': cc.find_library('m', required: false),
  'install': true,
}

# Cython's support code for memoryviews is compiled once, which makes each kernel a quarter the size.
cython = [py, '-m', 'cython', '-3']
py.extension_module(
  'memoryviews',
  custom_target(output: 'memoryviews.c', command: [cython, '--generate-shared', '@OUTPUT@']),
  subdir: package,
  kwargs: module_options,
)

checks = get_option('bounds_checks') ? 'True' : 'False'
cythonize = [
  cython,
  '--depfile',
  '--shared', 'fastreg._kernels.memoryviews',
  '--include-dir', meson.project_source_root() / 'src',
  '--directive', f'boundscheck=@checks@,initializedcheck=@checks@,wraparound=False',
  '--directive', 'cdivision=True,auto_pickle=False,binding=False',
  '@INPUT@',
  '--output-file', '@OUTPUT@',
]

sources = {}
foreach name : kernels + ['cpu']
  sources += {
    name: custom_target(
      input: name + '.pyx',
      output: fs.name(name) + '.c',
      depfile: fs.name(name) + '.c.dep',
      command: cythonize,
    ),
  }
endforeach

py.extension_module('cpu', sources['cpu'], subdir: package, kwargs: module_options)
foreach level : levels
  foreach path : kernels
    name = fs.name(path)
    py.extension_module(
      name + '_' + level,
      sources[path],
      c_args: c_args + level_flags[level] + ['-DPyInit_@0@=PyInit_@0@_@1@'.format(name, level)],
      subdir: fs.parent(package / path),
      kwargs: module_options,
    )
  endforeach
endforeach

py.install_sources(
  '__init__.py',
  'dispatch.py',
  'coordinate_descent/__init__.py',
  'fixed_effects/__init__.py',
  'loess/__init__.py',
  'sgd/__init__.py',
  subdir: package,
  preserve_path: true,
)
