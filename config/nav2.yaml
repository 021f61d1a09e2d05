# Feeds a Nav2 costmap from the lidar_seg node. Merge these blocks into your Nav2 parameter file, and see
# docs/deployment.md.

local_costmap:
  local_costmap:
    ros__parameters:
      plugins: [obstacle_layer, inflation_layer]
      obstacle_layer:
        plugin: nav2_costmap_2d::ObstacleLayer
        # All heights are z in the costmap's frame. The default minimum of 0.0 discards obstacles downhill.
        min_obstacle_height: -2.0
        max_obstacle_height: 2.0  # the robot's height, plus a margin for slopes
        observation_sources: obstacles all_returns
        obstacles:
          topic: /lidar_seg/filtered
          data_type: PointCloud2  # the default is LaserScan
          marking: true
          clearing: false
          min_obstacle_height: -2.0
          max_obstacle_height: 2.0  # the default of 0.0 discards every point
          obstacle_max_range: 15.0
          expected_update_rate: 0.5  # seconds without a cloud, after which the costmap is not current
        # Nav2 clears only along the rays to points. Over free ground those are the points that ~/filtered removes.
        all_returns:
          topic: /lidar_seg/labeled
          data_type: PointCloud2
          marking: false
          clearing: true
          min_obstacle_height: -2.0
          max_obstacle_height: 2.0
          raytrace_max_range: 20.0
      inflation_layer:
        plugin: nav2_costmap_2d::InflationLayer

# The node forms no bond, and bond_timeout applies to all nodes of a manager. A second manager keeps Nav2's bonds.
lifecycle_manager_lidar_seg:
  ros__parameters:
    node_names: [lidar_seg]
    autostart: true
    bond_timeout: 0.0

lidar_seg:
  ros__parameters:
    autostart: false  # the manager's first request is `configure`, which an active node refuses
