# A patch for db.yaml. The writer numbers and syncs its records, and then acknowledges each on the
# serial console, which a partition does not cut.
spec:
  template:
    spec:
      containers:
        - name: writer
          securityContext: {privileged: true}
          command:
            - sh
            - -c
            - |
              trap exit TERM
              exec 3>>/data/log
              number=$(busybox wc -l </data/log)
              while :; do
                number=$((number + 1))
                echo "record $number by $NODE" >&3 && busybox sync /data/log /data || exit
                echo "acknowledged record $number by $NODE" >/dev/ttyS0
                sleep 0.5
              done
