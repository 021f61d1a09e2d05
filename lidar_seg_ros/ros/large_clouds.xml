<?xml version="1.0" encoding="UTF-8"?>
<!--
  Fast DDS settings for a process that publishes large clouds. The default shared-memory segment of
  512 kB is overwritten before a reader has received a complete cloud.

  No network transport is declared here: one would bypass ROS_LOCALHOST_ONLY's interface list.
-->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>large_shared_memory</transport_id>
      <type>SHM</type>
      <segment_size>33554432</segment_size>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="large_clouds" is_default_profile="true">
    <rtps>
      <userTransports>
        <transport_id>large_shared_memory</transport_id>
      </userTransports>
      <sendSocketBufferSize>4194304</sendSocketBufferSize>
      <listenSocketBufferSize>4194304</listenSocketBufferSize>
    </rtps>
  </participant>
</profiles>
