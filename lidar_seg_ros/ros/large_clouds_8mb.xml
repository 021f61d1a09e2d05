<?xml version="1.0" encoding="UTF-8"?>
<!-- large_clouds.xml for a small /dev/shm. -->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>large_shared_memory</transport_id>
      <type>SHM</type>
      <segment_size>8388608</segment_size>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="large_clouds" is_default_profile="true">
    <rtps>
      <userTransports>
        <transport_id>large_shared_memory</transport_id>
      </userTransports>
      <sendSocketBufferSize>1048576</sendSocketBufferSize>
      <listenSocketBufferSize>1048576</listenSocketBufferSize>
    </rtps>
  </participant>
</profiles>
