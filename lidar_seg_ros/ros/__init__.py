"""The node, the bag player and replay: the only package that imports rclpy."""
