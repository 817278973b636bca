apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: systemd
enableServer: false
makeIPTablesUtilChains: false
nodeLeaseDurationSeconds: 20
evictionHard: {memory.available: 1Mi}
