set -e
cd "$(dirname "$0")"
rm -rf runs
python train.py runs/single
torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 train.py runs/sharded
onnxdiff compare runs/sharded runs/single
