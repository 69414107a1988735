tokmill_conformance::tests!(
    #[ignore = "needs a GPU"]
    tokmill_cuda::Cuda
);
