project(
  'fastreg',
  'c',
  version: '0.1.0',
  meson_version: '>=1.3',
  default_options: ['buildtype=release', 'c_std=gnu11'],
)

cc = meson.get_compiler('c')
if cc.get_argument_syntax() != 'gcc'
  error('fastreg needs the vector extensions of GCC or Clang. On Windows, set CC=clang.')
endif

py = import('python').find_installation(pure: false)

install_subdir(
  'src/fastreg',
  install_dir: py.get_install_dir(),
  install_tag: 'python-runtime',
  exclude_directories: ['_kernels', '__pycache__'],
)
subdir('src/fastreg/_kernels')
