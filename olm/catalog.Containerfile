# The base image must contain opm. To find one, run: oc adm release info --image-for=operator-registry
ARG OPM_IMAGE
FROM ${OPM_IMAGE}
COPY catalog /configs
LABEL operators.operatorframework.io.index.configs.v1=/configs
ENTRYPOINT ["/bin/opm"]
CMD ["serve", "/configs"]
