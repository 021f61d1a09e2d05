"""Reading and writing of point clouds, scan files and bags."""
