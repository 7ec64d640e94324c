protos: build/protoc/ready
	flock build/protoc/ready sh -c 'PATH=$(CURDIR)/build/protoc/bin:$$PATH python -m grpc_tools.protoc -Iprotos \
	  --python_out=protos --grpc_python_out=protos --mypy_out=quiet:protos $$(find protos -name "*.proto")'

# The oldest grpcio and protobuf that pyproject.toml allows: stubs work on newer ones, not older.
build/protoc/ready:
	python3 -m venv build/protoc
	build/protoc/bin/pip install -q grpcio-tools==1.76.0 protobuf==6.31.1 mypy-protobuf==3.6.0
	touch $@

.PHONY: protos
