import numpy as np

import teletensor as tt

with tt.LocalCluster(workers=2) as cluster, tt.EagerSession(cluster) as session:
    first, second = session.devices
    a = session.put(np.ones((512, 512), "float32"), device=first)
    with session.device(second):
        b = a @ a + 1  # Returns at once. Worker 1 takes `a` straight from worker 0.
    print(b.device, b[0, 0])
