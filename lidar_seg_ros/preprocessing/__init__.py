"""The CPU stages between a point cloud and the network input."""
