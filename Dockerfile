# Untested: no image has been built from this file. See docs/fleet.md.
#
#   docker build --tag tokmill .
#   docker run --gpus all --publish 8000:8000 --volume models:/cache tokmill serve Qwen/Qwen3-8B --host 0.0.0.0

FROM python:3.12-slim-bookworm AS router
RUN pip install --no-cache-dir vllm-router==0.1.17
USER 10001
ENTRYPOINT ["vllm-router"]

FROM python:3.12-slim-bookworm AS nvrtc
RUN pip install --no-cache-dir --target /site 'nvidia-cuda-nvrtc==13.0.*'

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY crates crates
RUN cargo build --release --locked

FROM debian:bookworm-slim
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates espeak-ng \
    && rm -r /var/lib/apt/lists && install --directory --owner 10001 /cache
COPY --from=nvrtc /site/nvidia/cu13/lib /opt/nvrtc
COPY --from=build /source/target/release/tokmill /usr/local/bin/
# Models and compiled kernels go to /cache. NVIDIA's container runtime brings the driver.
ENV TOKMILL_NVRTC=/opt/nvrtc/libnvrtc.so.13 XDG_CACHE_HOME=/cache NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
EXPOSE 8000
ENTRYPOINT ["tokmill"]
