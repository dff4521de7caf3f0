# Serves a run that is mounted at /model. See docs/guides/serving.md.
FROM python:3.12-slim

# LightGBM needs OpenMP's runtime.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/*

# "serve" is enough for a table. Add "torch", "text", "sound" or "dinov2" for a run with a network.
ARG EXTRAS=serve
# The default build of torch brings several gigabytes of GPU libraries.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN if [ "$EXTRAS" != serve ]; then \
        pip install --no-cache-dir --index-url "$TORCH_INDEX" torch torchvision; \
    fi

COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN pip install --no-cache-dir "/source[$EXTRAS]" \
    && useradd --create-home --uid 1000 acclimate

USER acclimate
EXPOSE 8080
HEALTHCHECK --start-period=60s CMD ["python", "-c", \
    "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8080/ping', timeout=10)"]
ENTRYPOINT ["acclimate", "serve", "/model", "--host", "0.0.0.0", "--port", "8080"]
