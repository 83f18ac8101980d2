# docker build -t trimtab .
# docker run -p 127.0.0.1:8080:8080 -v trimtab:/models trimtab serve owner/name-GGUF:Q4_K_M

ARG BASE=debian:bookworm-slim

FROM $BASE AS base
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libgomp1 python3 \
    && rm -rf /var/lib/apt/lists/*

FROM base AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ git python3-venv
COPY . /source
RUN python3 -m venv /opt/trimtab \
    && /opt/trimtab/bin/pip install --constraint /source/constraints.txt /source

FROM base
COPY --from=build /opt/trimtab /opt/trimtab
RUN useradd --uid 1000 --create-home trimtab && install --directory --owner trimtab /models
USER 1000
ENV PATH=/opt/trimtab/bin:$PATH HF_HOME=/models/huggingface TRIMTAB_CACHE=/models/trimtab TRIMTAB_HOST=0.0.0.0
VOLUME /models
WORKDIR /models
EXPOSE 8080
ENTRYPOINT ["trimtab"]
CMD ["serve"]
