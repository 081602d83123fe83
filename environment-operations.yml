# The operators' programs that the tests check the service, the manifests and the packages with.
name: gradbus-operations
channels:
  - conda-forge
dependencies:
  - bubblewrap=0.11.1
  - cmake=4.4.4
  - etcd=3.4.16
  - grpcurl=1.9.3
  - kubernetes-client=1.34.3
  - kubernetes-server=1.34.3
  - zsh=5.9
